"""Reading of results tables from other tools, such as spreadsheets, experiment trackers and papers."""
