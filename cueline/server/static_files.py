"""Serves the files of the web page."""

from pathlib import Path

from cueline.extras import require_extra

with require_extra("server"):
    from starlette.requests import Request
    from starlette.responses import FileResponse, Response
    from starlette.routing import Route

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPE_BY_SUFFIX = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def create_page_routes() -> list[Route]:
    """Return a route for `/` and one for each file of the page."""
    file_routes = [Route(f"/{path.name}", _serve_page_file) for path in _PAGE_DIRECTORY.iterdir()]
    return [Route("/", _serve_page_file), *file_routes]


async def _serve_page_file(request: Request) -> Response:
    file_name = request.scope["path"].rpartition("/")[2] or "index.html"
    path = _PAGE_DIRECTORY / file_name
    return FileResponse(path, headers=_RESPONSE_HEADERS, media_type=_MEDIA_TYPE_BY_SUFFIX[path.suffix])
