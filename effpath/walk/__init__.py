"""From a trace to paths: the request, the plan, the start, the walk and its rules."""
