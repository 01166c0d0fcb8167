"""General helpers: text, encodings, charts, files and retries. Nothing here knows about scheduling."""
