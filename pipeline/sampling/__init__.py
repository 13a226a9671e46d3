"""Which sample a step gets. Pure functions of the job and the step."""
