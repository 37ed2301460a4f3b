"""Tables and figures. They take numbers and labels, and know no model."""
