"""Running a workflow: its file, its cache, its output folder and its footprint."""
