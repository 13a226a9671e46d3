"""A user's own objective, named in the job file as `{factory: module:Class}`."""
