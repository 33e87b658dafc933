apiVersion: v2
name: meshserve
description: Serves one model with meshserve, on one host for each replica or on several
type: application
version: 0.1.0
