"""Tables and figures that are drawn from runs, and the papers' own figures beside them."""
