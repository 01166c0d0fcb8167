"""Right-sizing: lowers memory reservations to what similar jobs needed, and handles the jobs that outgrow them."""
