"""`gaitdef reviews`: list the probes that await a verdict, and confirm, reject or withdraw."""

from typing import Annotated

import typer

from gaitdef.cli import output
from gaitdef.cli.galleries import create_client
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.cli.walks import Gallery
from gaitdef.service.vocabulary import DEFAULT_GALLERY

app = typer.Typer(help="Review matches and near misses.", no_args_is_help=True)
Candidate = Annotated[str, typer.Argument(help="The id of one of the search's candidates.")]
Replaces = Annotated[str | None, typer.Option(help="The id of another key's review, to overrule it.")]


@app.command()
def pending(
    gallery: Gallery = DEFAULT_GALLERY,
    subject: Annotated[str | None, typer.Option(help="The person who was named, or was nearest.")] = None,
    source: Annotated[str | None, typer.Option(help="The camera.")] = None,
    as_json: AsJson = False,
) -> None:
    """What awaits a verdict, newest first. The decision `unknown` is a near miss, which may be a stranger."""
    output.print_listing(create_client().list_pending_reviews(gallery, subject=subject, source=source), as_json)


@app.command()
def confirm(
    search_id: str,
    subject: Candidate,
    enrol: Annotated[bool, typer.Option("--enrol", "--enroll", help="Add the kept walk to this person.")] = False,
    replaces: Replaces = None,
    as_json: AsJson = False,
) -> None:
    """Record that a search showed this person."""
    reply = create_client().review_search(search_id, "confirmed", subject=subject, replaces=replaces, enrol=enrol)
    notes = [f"Confirmed {subject}."]
    if walk := reply["enrolment"]:
        notes.append("They had this walk already." if walk["duplicate"] else f"Enrolled the walk {walk['walk_id']}.")
        notes += [f"{flag['code']}: {flag['detail']}" for flag in walk["flags"] or []]
    output.print_result(reply, as_json, " ".join(notes))


@app.command()
def reject(search_id: str, subject: Candidate, replaces: Replaces = None, as_json: AsJson = False) -> None:
    """Record that a search did not show this person, and erase what was kept under their name."""
    reply = create_client().review_search(search_id, "rejected", subject=subject, replaces=replaces)
    output.print_result(reply, as_json, f"Rejected {subject}.")


@app.command()
def withdraw(search_id: str, subject: Candidate, as_json: AsJson = False) -> None:
    """Undo the verdict on this person, and erase the walk that it enrolled."""
    client = create_client()
    review = next((item for item in client.read_search(search_id)["reviews"] if item["subject"] == subject), None)
    if review is None:
        raise CommandError(f"The search {search_id} has no review of {subject}.")
    client.withdraw_review(search_id, review["id"])
    walk_note = f" Erased the walk {review['walk_id']}." if review["walk_id"] else ""
    output.print_result({"withdrawn": review["id"]}, as_json, f"Withdrew the review of {subject}.{walk_note}")
