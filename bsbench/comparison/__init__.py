"""A comparison: from its overrides to a spec, and from that to the jobs that tune and test."""
