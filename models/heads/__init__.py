"""Detection heads. Each owns its box coder, and builds its assigner and criterion."""
