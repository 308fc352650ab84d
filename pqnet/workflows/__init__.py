"""One function for each verb: the stages joined up over a workspace."""
