"""Read the logs of Inspect and lm-evaluation-harness as evaluations."""
