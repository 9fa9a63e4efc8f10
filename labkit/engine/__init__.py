"""One elementwise kernel for every arity and layout: plan it, write its source, launch it."""
