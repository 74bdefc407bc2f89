"""The service's tables. Changing one needs a migration in gallery/storage/migrations/versions. Times are Unix seconds.

A row with a foreign key to `subjects` is deleted with that person, and follows a merge.
"""

import sqlalchemy as sa

from gaitdef.gallery.storage.schema import make_foreign_key, make_padding_column, metadata

_IS_REVIEW = sa.text("action = 'review'")

keys = sa.Table(
    "keys",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("digest", sa.String, nullable=False, unique=True),
    sa.Column("role", sa.String, nullable=False),
    sa.Column("galleries", sa.JSON(none_as_null=True)),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
)

# No foreign keys: the log outlives what it describes, and names people by opaque id alone.
audit = sa.Table(
    "audit",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("action", sa.String, nullable=False),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("outcome", sa.String, nullable=False),
    sa.Column("gallery", sa.String),
    sa.Column("model", sa.String),
    sa.Column("input_digest", sa.String),
    sa.Column("source", sa.String),
    sa.Column("subject_ref", sa.String),
    sa.Column("walk_id", sa.String),
    sa.Column("search_id", sa.String),
    sa.Column("details", sa.JSON, nullable=False),
    # On the rows of a sighting's search and reviews, when it was stored. Null once they are redacted.
    sa.Column("sighted_at", sa.Double),
    sa.Index("audit_by_sighting_time", "sighted_at"),
    sa.Index("audit_reviews", "action", "sighted_at", sqlite_where=_IS_REVIEW, postgresql_where=_IS_REVIEW),
    sa.Index("audit_by_gallery", "gallery", "number"),
    sa.Index("audit_by_search", "search_id"),
    sa.Index("audit_by_source", "gallery", "source", "number"),
)

# The tables from here on serve recordings and cameras: see `service.streams`.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False, unique=True),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("input_digest", sa.String, nullable=False),
    sa.Column("source", sa.String),
    sa.Column("fps", sa.Double),
    sa.Column("recorded_at", sa.Double),
    sa.Column("budget", sa.Double, nullable=False),
    sa.Column("state", sa.String, nullable=False, index=True),
    sa.Column("error", sa.JSON(none_as_null=True)),
    sa.Column("run", sa.Integer, nullable=False),  # how many runs have begun. Only the latest may write
    sa.Column("position", sa.JSON, nullable=False),  # of the latest save
    sa.Column("progress", sa.Double, nullable=False),
    sa.Column("tally", sa.JSON, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("finished_at", sa.Double),
    sa.Column("video_options", sa.JSON(none_as_null=True)),
    sa.Column("coverage", sa.JSON(none_as_null=True)),
    sa.Column("filename", sa.String),
    sa.Column("size_bytes", sa.BigInteger),
    sa.Column("region", sa.JSON(none_as_null=True)),
    sa.Column("line", sa.JSON(none_as_null=True)),
    sa.Column("idempotency_digest", sa.String),  # of the key's name and its Idempotency-Key
    # Only jobs with the same scope share passes and a budget. It is null, except for a key that sees only its own jobs.
    sa.Column("scope", sa.String),
    sa.Index("jobs_by_idempotency", "idempotency_digest", unique=True),
    sa.Index("jobs_by_source", "gallery_id", "source"),
)

# The matches of unfinished jobs. See budget.py.
held_matches = sa.Table(
    "held_matches",
    metadata,
    sa.Column("search_id", sa.String, primary_key=True),
    sa.Column("job", sa.String, make_foreign_key("jobs"), nullable=False, index=True),
    sa.Column("subject_id", sa.String, make_foreign_key("subjects"), nullable=False, index=True),
    sa.Column("min_target", sa.Double, nullable=False),
    sa.Column("search", sa.JSON, nullable=False),
    sa.Column("sighting", sa.JSON, nullable=False),
)

cameras = sa.Table(
    "cameras",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),  # new with each change of settings
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("region", sa.JSON(none_as_null=True)),
    sa.Column("budget", sa.Double, nullable=False),
    sa.Column("status", sa.JSON, nullable=False),
    sa.Column("tally", sa.JSON, nullable=False),
    make_padding_column(),
    sa.Column("url", sa.String, nullable=False),  # encrypted
    sa.Column("origin", sa.String),  # the scheme, host and port. Null while `url` is plaintext from release 0.5.0
    sa.Column("video_options", sa.JSON(none_as_null=True)),
    sa.Column("line", sa.JSON(none_as_null=True)),
)

sightings = sa.Table(
    "sightings",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("subject_id", sa.String, make_foreign_key("subjects"), nullable=False),
    sa.Column("search_id", sa.String, nullable=False, index=True),
    sa.Column("job", sa.String, index=True),
    sa.Column("camera", sa.String),
    sa.Column("start", sa.Double, nullable=False),
    sa.Column("end", sa.Double, nullable=False),
    sa.Column("at", sa.Double),
    sa.Column("box", sa.JSON, nullable=False),
    sa.Column("false_match_probability", sa.Double, nullable=False),
    sa.Column("false_match_target", sa.Double, nullable=False),
    sa.Column("extrapolated", sa.Boolean, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    # `at`, or if that is null, the job's creation time plus `start`.
    sa.Column("sort_time", sa.Double, nullable=False, server_default="0"),
    sa.Column("direction", sa.String),
    # These identify the pass in another recording: its angle in the picture, and all the time in which any has seen it.
    sa.Column("heading", sa.Double),
    sa.Column("first_at", sa.Double),
    sa.Column("last_at", sa.Double),
    sa.Index("sightings_by_subject", "subject_id", "sort_time", "number"),
    sa.Index("sightings_by_camera", "camera", "sort_time", "number"),
    sa.Index("sightings_in_order", "gallery_id", "number"),
    sa.Index("sightings_by_time", "gallery_id", "sort_time", "number"),
)

camera_changes = sa.Table(
    "camera_changes",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("camera", sa.String, nullable=False),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("detail", sa.String),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
)

# The events other than new sightings and cameras' changes. No foreign key: a gallery's erasure outlives the gallery.
feed = sa.Table(
    "feed",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("gallery", sa.String, nullable=False),
    sa.Column("reference", sa.String),  # the id of the search or the job, whose row is read when the event is sent
    sa.Column("data", sa.JSON(none_as_null=True)),  # of an erasure
    sa.Column("created_at", sa.Double, nullable=False, index=True),
)

# One row: the number last given to a job or an event.
counter = sa.Table(
    "counter",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("number", sa.BigInteger, nullable=False),
)

webhooks = sa.Table(
    "webhooks",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("galleries", sa.JSON(none_as_null=True)),
    sa.Column("delivered", sa.BigInteger, nullable=False),  # the number of the latest event that it is done with
    sa.Column("failure", sa.String),
    sa.Column("created_at", sa.Double, nullable=False),
    make_padding_column(),
    sa.Column("url", sa.String, nullable=False),  # encrypted
    sa.Column("secret", sa.String, nullable=False),  # encrypted
    sa.Column("origin", sa.String),  # as in `cameras`
    sa.Column("disabled_at", sa.Double),  # when the receiver answered 410 Gone
    sa.Column("retry_at", sa.Double),  # from the receiver's Retry-After header
)

# At most one row: the number of the latest event that the MQTT broker has acknowledged.
mqtt_cursor = sa.Table(
    "mqtt_cursor",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("delivered", sa.BigInteger, nullable=False),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("duty", sa.String, primary_key=True),
    sa.Column("holder", sa.String, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# See probes.py. A row holds no image, and names its person by opaque id.
probes = sa.Table(
    "probes",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("search_id", sa.String, nullable=False, unique=True),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("subject_id", sa.String, make_foreign_key("subjects"), nullable=False),  # confirmed, or else nearest
    sa.Column("source", sa.String),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("is_match", sa.Boolean, nullable=False),
    sa.Column("is_confirmed", sa.Boolean, nullable=False, default=False),
    sa.Column("cohort_ratio", sa.Double, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Index("probes_by_subject", "subject_id"),
    sa.Index("probes_by_age", "gallery_id", "created_at"),
    sa.Index("probes_by_key", "gallery_id", "key", "number"),
    sa.Index("probes_by_source", "gallery_id", "key", "source"),
)

probe_contents = sa.Table(
    "probe_contents",
    metadata,
    sa.Column("search_id", sa.String, primary_key=True),
    make_padding_column(),
    sa.Column("search", sa.JSON, nullable=False),  # the fields of its `audit.Event`
    sa.Column("height", sa.Double),
    sa.Column("still", sa.LargeBinary),  # encrypted
    sa.Column("masks", sa.LargeBinary, nullable=False),  # encrypted
)
