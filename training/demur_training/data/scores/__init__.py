"""Tables of what a model that runs elsewhere said of labelled images."""
