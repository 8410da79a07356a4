"""Which parameters an optimizer holds, in which groups, with which settings, and the state that they need."""
