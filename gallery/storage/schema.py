"""The gallery's tables. Changing one needs a migration in migrations/versions. Times are Unix seconds."""

import hashlib
import secrets

import sqlalchemy as sa

metadata = sa.MetaData()  # of the whole database: the service adds its tables to it

# When SQLite rebalances a page it can leave stale copies of rows there, which secure_delete never reaches.
# A page of zeros ahead of the personal columns pushes those onto overflow pages, which are never copied and
# are wiped whole. For the same reason no personal column is indexed: subjects are found by a digest.
PAGE_SIZE = 4096


def generate_id() -> str:
    return secrets.token_hex(16)


def compute_subject_digest(gallery_id: str, subject: str) -> str:
    return hashlib.sha256(f"{gallery_id}/{subject}".encode()).hexdigest()


def make_padding_column() -> sa.Column[bytes]:
    return sa.Column("padding", sa.LargeBinary, nullable=False, default=bytes(PAGE_SIZE))


def make_foreign_key(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"{table}.id", ondelete="CASCADE")


galleries = sa.Table(
    "galleries",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False, unique=True),
    # Incremented by every change, under the row's lock, so versions commit in order on any database.
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("false_match_target", sa.Double),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("review_days", sa.Double, nullable=False, server_default="0"),  # for which probes are kept
)

subjects = sa.Table(
    "subjects",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("digest", sa.String, nullable=False, unique=True),
    make_padding_column(),
    sa.Column("subject", sa.String, nullable=False),
    sa.Column("name", sa.String),
    sa.Index("subjects_in_order", "gallery_id", "version"),
)

# The opaque ids of subjects who were merged into others, which the audit log still holds.
aliases = sa.Table(
    "aliases",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("subject_id", sa.String, make_foreign_key("subjects"), nullable=False, index=True),
)

walks = sa.Table(
    "walks",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), nullable=False),
    sa.Column("subject_id", sa.String, make_foreign_key("subjects"), nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("digest", sa.String, nullable=False),
    sa.Column("frames", sa.Integer, nullable=False),
    sa.Column("source", sa.String),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("segmenter", sa.String),  # what made the silhouettes. Null in rows from release 0.3.1 and earlier
    sa.Column("reviewer", sa.String),  # the name of the key whose review added the walk
    sa.Column("search_id", sa.String, index=True),  # of that review. Null once the search's audit row is redacted
    sa.Index("walks_in_order", "gallery_id", "version"),
    sa.Index("walks_by_expiry", "gallery_id", "expires_at"),
    sa.Index("walks_by_digest", "subject_id", "digest", unique=True),
)

templates = sa.Table(
    "templates",
    metadata,
    sa.Column("walk_id", sa.String, make_foreign_key("walks"), primary_key=True),
    make_padding_column(),
    sa.Column("consent", sa.String),
    sa.Column("masks", sa.LargeBinary, nullable=False),
)

embeddings = sa.Table(
    "embeddings",
    metadata,
    sa.Column("walk_id", sa.String, make_foreign_key("walks"), primary_key=True),
    sa.Column("fingerprint", sa.String, primary_key=True),
    make_padding_column(),
    sa.Column("vector", sa.LargeBinary, nullable=False),
    # See `embedding.Reference`. Both are null in rows from release 0.3.1 and earlier, which have other fingerprints.
    sa.Column("magnitude", sa.Double),
    sa.Column("yardstick", sa.Double),
)

# See vectors.py.
packs = sa.Table(
    "packs",
    metadata,
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("fingerprint", sa.String, primary_key=True),
    make_padding_column(),
    sa.Column("owners", sa.String, nullable=False),
    sa.Column("sketches", sa.LargeBinary, nullable=False),
)

# Tells other processes what to drop from their indexes. A walk that is listed here and is also in `walks` was given
# new frame times or another owner.
removals = sa.Table(
    "removals",
    metadata,
    sa.Column("gallery_id", sa.String, make_foreign_key("galleries"), primary_key=True),
    sa.Column("version", sa.BigInteger, primary_key=True),
    sa.Column("walk_id", sa.String, primary_key=True),
)

# See history.py. No foreign keys: the history outlives what it describes.
history = sa.Table(
    "history",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("action", sa.String, nullable=False),
    sa.Column("gallery", sa.String, nullable=False),
    sa.Column("gallery_id", sa.String),
    sa.Column("subject_id", sa.String, index=True),
    sa.Column("subject_hmac", sa.String, index=True),
    sa.Column("successor_id", sa.String),
    sa.Column("successor_hmac", sa.String, index=True),
    sa.Column("walk_id", sa.String, index=True),
    sa.Column("walk_hmac", sa.String, index=True),
    sa.Column("padding", sa.LargeBinary),  # null where `details` is
    sa.Column("details", sa.JSON(none_as_null=True)),
    sa.Index("history_by_action", "gallery", "action", "number"),
)

# See encryption.py.
data_keys = sa.Table(
    "data_keys",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("master_key_id", sa.String, primary_key=True),
    sa.Column("encrypted_key", sa.String, nullable=False),
)
