"""The first step only: from one followed run to a wiring that has been tested."""
