"""Callbacks pickled by earlier releases name this module."""

from nanguard.integrations._trainer_guard import TrainerGuard

Escort = TrainerGuard
