"""From sizes to the plan of an epoch."""
