# memoryd beside Open WebUI and SillyTavern. See docs/docker.md.
name: memoryd

services:
  memoryd:
    build: .
    restart: unless-stopped
    stop_grace_period: 20s
    cap_drop: [ALL]
    environment:
      MEMORYD_SERVER__ALLOWED_HOSTS: '["memoryd"]'
      TZ: ${TZ:-UTC}
    ports: ["127.0.0.1:8765:8765"]
    # One network for each frontend, so that Open WebUI cannot reach SillyTavern, which has no login by default.
    networks: [open-webui, sillytavern]
    volumes:
      - memoryd:/data
      # The daemon reads the chats. `memoryd connect sillytavern` writes to the other three.
      - sillytavern-data:/sillytavern/data:ro
      - sillytavern-config:/sillytavern/config
      - sillytavern-plugins:/sillytavern/plugins
      - sillytavern-extensions:/sillytavern/extensions

  open-webui:
    image: ghcr.io/open-webui/open-webui:main
    restart: unless-stopped
    ports: ["127.0.0.1:3000:8080"]
    networks: [open-webui]
    volumes:
      - open-webui:/app/backend/data

  sillytavern:
    image: ghcr.io/sillytavern/sillytavern:latest
    restart: unless-stopped
    environment:
      # memoryd's user and group, so that each container can read the other's files.
      PUID: "1000"
      PGID: "1000"
      # Connections to the published port come from the network's gateway, in one of Docker's default ranges.
      SILLYTAVERN_WHITELIST: '["127.0.0.1", "172.16.0.0/12", "192.168.0.0/16"]'
    ports: ["127.0.0.1:8000:8000"]
    networks: [sillytavern]
    volumes:
      - sillytavern-data:/home/node/app/data
      - sillytavern-config:/home/node/app/config
      - sillytavern-plugins:/home/node/app/plugins
      - sillytavern-extensions:/home/node/app/public/scripts/extensions/third-party

networks:
  open-webui:
  sillytavern:

volumes:
  memoryd:
  open-webui:
  sillytavern-config:
  sillytavern-data:
  sillytavern-extensions:
  sillytavern-plugins:
