"""The messages and interfaces between XCE's processes and layers."""
