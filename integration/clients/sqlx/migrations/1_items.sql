CREATE TYPE mood AS ENUM ('calm', 'busy');
CREATE TABLE items (id bigserial PRIMARY KEY, client int NOT NULL, n int CHECK (n >= 0), mood mood DEFAULT 'calm');
