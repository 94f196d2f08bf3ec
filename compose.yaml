# The service with its whole jail, and no privilege. See docs/operating/deployment.md.
name: warmgraph

services:
  warmgraph:
    build:
      context: .
      args:
        EXTRAS: demo
    ports:
      - 127.0.0.1:8765:8765
    volumes:
      - state:/var/lib/warmgraph
      - cache:/var/cache/warmgraph
    restart: unless-stopped
    # It collects the processes that a killed parent leaves.
    init: true
    # The service lets its runs finish, and one may take ten minutes.
    stop_grace_period: 11m
    # These hold what a run overshoots.
    mem_limit: 8g
    pids_limit: 8192
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
      # Docker's default profile refuses to make namespaces.
      - seccomp=deploy/seccomp.json
      # Docker's default profile refuses every mount. A host with no AppArmor ignores this.
      - apparmor=warmgraph-container
      # The kernel refuses a run its own /proc while parts of the container's are covered.
      - systempaths=unconfined

volumes:
  state:
  cache:
