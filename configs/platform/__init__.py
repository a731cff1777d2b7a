"""The settings that matter once a cluster has several models or several teams.

May import from configs: errors, fields.
"""
