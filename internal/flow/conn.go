package flow

import (
	"errors"
	"io"
)

// UntilClosed reads an upgraded connection, which ends in the same way whether its peer has closed or
// reset it. A peer that exits with unread input resets it, and what it wrote before must still arrive.
func UntilClosed(conn io.Reader) io.Reader { return untilClosed{conn} }

type untilClosed struct{ conn io.Reader }

func (u untilClosed) Read(into []byte) (int, error) {
	n, err := u.conn.Read(into)
	if err != nil {
		err = io.EOF
	}
	return n, err
}

// CloseWrite tells a connection's peer that no more comes, and leaves the other direction open.
func CloseWrite(conn io.Writer) error {
	halves, ok := conn.(interface{ CloseWrite() error })
	if !ok {
		return errors.ErrUnsupported
	}
	return halves.CloseWrite()
}
