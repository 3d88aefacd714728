"""Whether a model in service still keeps its promises: audits, drift and workload."""
