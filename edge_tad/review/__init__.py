"""The report that a person reviews: a card for each event, and all that could not be judged."""
