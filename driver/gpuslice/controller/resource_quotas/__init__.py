"""Holds converted pods to the ResourceQuotas that name what they asked for before they were converted.

The API server counts only the resources that a stored pod has, and kube-scheduler would look for those same
resources on the node. So the leader counts instead. It alone allocates, which is why the count cannot race.
"""
