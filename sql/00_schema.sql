CREATE SCHEMA ramal;
COMMENT ON SCHEMA ramal IS 'Views and storage of the extension ramal';
GRANT USAGE ON SCHEMA ramal TO PUBLIC;
