"""Tables and figures that compare scored runs."""
