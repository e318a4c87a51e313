"""Agents: what turns a task into model calls and actions."""
