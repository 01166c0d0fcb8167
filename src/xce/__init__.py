"""XCE: a batch scheduler that explains itself."""
