"""A trial on a gallery's own enrolments."""

from typing import Annotated

from fastapi import APIRouter, Query

from gaitdef.gallery.scoring.trial import DEFAULT_TRAFFIC
from gaitdef.gallery.scoring.trial_results import TrialResults
from gaitdef.service.api.access import Admin
from gaitdef.service.pipeline.gallery_trial import run_gallery_trial
from gaitdef.service.schemas.requests import Id
from gaitdef.service.storage import audit

router = APIRouter(prefix="/galleries", tags=["galleries"])

Traffic = Annotated[int, Query(ge=1, le=10**7, description="The people who pass one camera in a day.")]


@router.post("/{gallery}/trial")
def run_trial(caller: Admin, gallery: Id, traffic: Traffic = DEFAULT_TRAFFIC) -> TrialResults:
    """Search for each enrolled walk among the others, as its person and as a stranger. The results are not stored."""
    results = run_gallery_trial(caller.service, gallery, traffic)
    with caller.service.database.write() as db:
        details = {"people": len(results.people)}
        audit.record_events(db, [caller.event("trial", gallery=gallery, model=results.model, details=details)])
    return results
