"""Element-wise functions as data: recorded once, then evaluated by every route. Does not import the DSL."""
