"""The erasure route, which returns a plan and executes it on confirmation."""

from fastapi import APIRouter, Request

from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody
from memoryd.services.forgetting.plan import ErasurePlan, ErasureTarget

router = APIRouter(tags=["forgetting"])


class ForgetBody(ErasureTarget, RequestBody):
    space: str | None = None
    confirm: bool = False
    expect: str | None = None


@router.post("/v1/forget")
def forget_target(body: ForgetBody, request: Request, memory: MemoryDep, access: AccessDep) -> ErasurePlan:
    """Show what would be erased, or with `confirm` erase it for good.

    Give a plan's `fingerprint` as `expect` to erase only if the same messages still match.
    """
    space = access.authorize_space(body.space)
    if proxy := getattr(request.app.state, "proxy", None):
        proxy.drain_writes()  # a queued exchange would otherwise be recorded after the erasure
    if body.confirm:
        return memory.forgetting.erase_target(space, body, access.can_access_space, body.expect)
    return memory.forgetting.plan_erasure(space, body, access.can_access_space)
