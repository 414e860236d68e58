package forward

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// splice joins a stream to a connection that has switched protocols, until both directions have ended or the stream has.
func splice(s *exchange.Stream, b *bodies, asked *protocol.Request, response *http.Response) error {
	apiserver, switched := response.Body.(io.ReadWriteCloser)
	if !switched || asked.Upgrade == "" {
		return errors.New("the apiserver answered 101, and that was no upgrade which was asked for")
	}
	s.Send(&protocol.Response{Status: response.StatusCode, Header: response.Header})
	ctx, end := context.WithCancelCause(s.Context())
	defer end(nil)
	context.AfterFunc(ctx, func() { _ = apiserver.Close() }) // nobody is left to tell
	var download sync.WaitGroup
	download.Go(func() { _ = b.down.Copy(ctx, flow.Source{Reader: flow.UntilClosed(apiserver)}) }) // it fails only when the node wants no more

	// An apiserver that takes no more may have written its last word, such as a command's exit code. That must still arrive.
	_, err := io.Copy(apiserver, b.up)
	switch {
	case errors.Is(err, flow.ErrOverrun):
		end(err)
	case err == nil && flow.CloseWrite(apiserver) != nil:
		_ = apiserver.Close() // the only other way to tell it
	}
	s.Send(&protocol.Credit{End: true})
	download.Wait()
	return context.Cause(ctx)
}
