"""Talking to a running service, with or without asyncio."""

from demur.client.asynchronous import AsyncClient
from demur.client.blocking import Client
from demur.review.records import Case

__all__ = ["AsyncClient", "Case", "Client"]
