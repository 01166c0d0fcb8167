"""The dashboard and the metrics: views of what the daemon tells the user who runs them."""
