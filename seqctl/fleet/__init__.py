"""What workers share through the database besides work: their registry and their schedules."""
