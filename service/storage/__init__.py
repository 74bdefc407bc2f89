"""The service's own records: keys, the audit log, reviews, jobs, cameras, sightings and events."""
