"""Running a job through the Ray Jobs API."""
