"""Places several pods in one decision, now or in room that others have yet to leave."""
