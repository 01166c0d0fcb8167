"""The data types that all packages share: jobs, specs, reasons and errors. No I/O and no clock."""
