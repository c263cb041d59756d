"""Which worker gets a request, and when. Pure: no clock, no network."""
