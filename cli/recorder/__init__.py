"""`gaitdef search`: a recorder's files, their start times, and the record of which have been searched."""
