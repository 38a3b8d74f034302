"""Writing a checkpoint in other runtimes' formats."""
