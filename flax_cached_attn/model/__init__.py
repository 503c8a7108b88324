"""A user's model as generation sees it: the protocol, its proof and its compiled programs."""
