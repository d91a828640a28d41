"""How a run is made: networks, methods, schedules and timings."""
