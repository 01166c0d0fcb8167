"""What a private daemon and a cluster's leader share: the engine, client connections and request handlers."""
