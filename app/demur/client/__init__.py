"""Talking to a running service, with or without asyncio."""

from demur.client.clients import AsyncClient, Client
from demur.review.schemas import Case
