services:
  main:
    depends_on:
      vault:
        condition: service_started
  vault:
    build: vault
