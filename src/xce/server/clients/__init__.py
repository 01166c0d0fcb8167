"""Client connections: b* commands, interactive jobs and blaunch."""
