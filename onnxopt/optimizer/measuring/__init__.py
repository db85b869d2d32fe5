"""Never worse than the input: what the cost model only estimates is measured in the target's own runtime.

probe      times the cost model's rates on this machine
referees   time each doubtful rewrite on one block of its kind
gauges     hold the whole result against the input
search     retreats from a result that measures worse
memory     keeps the choices for the next run
results    what is then known of the gain
"""
